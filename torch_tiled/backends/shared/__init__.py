"""What the backends of one family share: the form in which a call reaches them, and its loops."""
