"""The server under load: beside llama.cpp, and over thousands of requests."""
