"""The dashboard: static pages that call the API from the browser."""
