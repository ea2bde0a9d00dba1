"""Speed and accuracy beside other packages. Run each module with nothing else running."""
