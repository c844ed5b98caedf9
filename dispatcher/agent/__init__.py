"""Runs on workers: measures the machine, and starts and watches attempts.

It is shipped as a zipapp under another package name, so its imports are relative. It uses only
Python 3.9's standard library and `pynvml`.
"""
