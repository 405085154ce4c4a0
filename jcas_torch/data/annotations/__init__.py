"""Readers for the exports of annotation tools."""
