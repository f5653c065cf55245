"""Groups, features, odd networks and their significance."""
