"""The stand-in cloud and the demo that runs against it. The product never imports this."""
