"""Measures tagway beside other proxies. Run it with `python3 -m benches.compare`."""
