"""The three stateful stages, each as the owner of one partition runs it. They know neither Faust nor a broker."""
