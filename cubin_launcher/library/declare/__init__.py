"""What Library.add declares: an export's parameters and the calls that they allow."""
