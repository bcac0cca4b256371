"""Files for Airflow and Kubeflow, and what a Kubeflow pod runs."""
