"""Runs where ExecuTorch or PyTorch is installed, and never imports bitwatch."""
