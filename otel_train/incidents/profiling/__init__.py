"""What a rank gathers on its speed, on its background thread. `profiler.py` joins the rest."""
