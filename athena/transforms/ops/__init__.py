"""The operations behind the catalog: functions of float32 [N,C,H,W] images in [0,1], in one module for each family."""
