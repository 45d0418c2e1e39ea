"""What a job will take of GPU memory, host memory, scratch and store: arithmetic on its settings and configs."""
