"""The jobs: their folders on disk, those that have not ended, and the requests that change them."""
