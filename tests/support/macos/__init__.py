"""What Linux can check of the macOS build: that it compiles, links, and names real Apple API."""
