"""What a fit returns, and what can be computed from it afterwards."""
