"""The values that describe a convolution. They import nothing from the other stages."""
