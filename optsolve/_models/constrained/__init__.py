"""Dense quadratic programmes, and the local model of SQP that is built on them."""
