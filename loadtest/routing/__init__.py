"""Measures routing and shares over three replicas, behind HAProxy and on one Redis."""
