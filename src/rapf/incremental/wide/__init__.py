"""This project's most accurate method. Start at method.py."""
