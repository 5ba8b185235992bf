"""One save: staging, writing and the commit."""
