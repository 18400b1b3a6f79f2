"""What the scans, the convolution and their steps share."""
