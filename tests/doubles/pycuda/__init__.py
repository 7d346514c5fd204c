from double_driver import SETTINGS

if SETTINGS["package"] != "pycuda":
    raise ModuleNotFoundError("No module named 'pycuda'")
