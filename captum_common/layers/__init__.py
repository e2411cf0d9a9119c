"""Looking inside a model: what it is made of, where its tokens lie, and hooking its layers."""
