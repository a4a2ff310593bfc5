"""Plain values, and any object that has a state dict."""
