"""Gradients and curvature at a model's matrices: second moments, Kronecker factors and Hessians."""
