"""The layers of language models, as plain math. Nothing here says where or how they run."""
