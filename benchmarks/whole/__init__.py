"""Whole models on a CPU, beside llama.cpp and ONNX Runtime."""
