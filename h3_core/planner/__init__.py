"""Estimates of memory and time, and the search for the best parallel layout. Nothing here touches a device."""
