"""Aerial images paired with street views."""
