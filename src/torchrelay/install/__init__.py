"""Install the CRDs and the operator in a cluster, check them, and uninstall the operator."""
