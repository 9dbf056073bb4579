"""Reading what earlier releases have stored."""
