"""Code that is shipped to workers by value. It may import only the standard library, and not itself."""
