import gc


def pytest_collection_finish():
    # Or each full collection walks every imported module and thousands of tests again.
    gc.collect()
    gc.freeze()
