"""The admin's console and the tenants' portal: plain ES modules that call the HTTP API, with no build step."""
