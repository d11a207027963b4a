"""What the gateway counts and logs about its requests, never their content."""
