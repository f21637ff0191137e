"""What several test files share."""

import os
import shutil
import time

import pytest

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def program(name):
    """Its path. Without it the test is skipped, except in CI."""
    if not (path := shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin")):
        (pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip)(f"{name} is not installed")
    return path


def wait_until(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return value
