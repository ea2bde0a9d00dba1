"""Speed and accuracy beside other packages. Run a module from the checkout, with nothing else running."""
