"""Run the steps over a whole corpus, as tasks that can be resumed and spread over workers."""
