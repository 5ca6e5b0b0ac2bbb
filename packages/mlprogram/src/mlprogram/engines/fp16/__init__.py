"""The reference engine in fp16, watched for the faults that devices have."""
