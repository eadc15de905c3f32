"""`fedquad server` and `fedquad site`: they set up, start and watch Flower's programs and nginx."""
