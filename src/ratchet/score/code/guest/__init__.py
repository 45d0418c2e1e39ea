"""What runs inside the sandboxes. It imports only the standard library, and as little of that as it can."""
