"""`audit_cast`: try hard inputs, find the modes that fit, then name what departs from them."""
