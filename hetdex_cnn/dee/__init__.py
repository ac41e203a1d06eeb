"""DEE_mean of House et al. (2024): a t-SNE map and the mean vote of each source's neighbours."""
