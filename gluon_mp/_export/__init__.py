"""Converts trained models for mixed-precision inference."""
