"""Inference that uses where the outcomes lie: smoothness, random fields, clusters and peaks."""
