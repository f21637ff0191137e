"""Models that turn each input into a vector or a score: embeddings and reranking."""
