"""The output layer and its softmax cross-entropy, without the whole logits."""
