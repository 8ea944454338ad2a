"""DCGAN (Radford, Metz and Chintala, 2015): noise in, image out."""
