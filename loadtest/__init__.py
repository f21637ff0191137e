"""The measurements that only Fairlane's developers need. The load test itself is `fairlane.bench`."""
