"""FP8 training. A kind of layer is one file over `product.scaled_product`."""
