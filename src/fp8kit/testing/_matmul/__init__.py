"""`audit_matmul`: judge a product by the bound, then look for what explains its errors."""
