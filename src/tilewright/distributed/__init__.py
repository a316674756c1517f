"""From a program over a mesh of devices to the host program that each of them runs."""
