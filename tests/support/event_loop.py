"""An event loop in a thread, for tests that block while the code under test runs on a loop."""

import asyncio
import contextlib
import threading


@contextlib.contextmanager
def in_background():
    """Yield `run(function, *args)`, which calls on the loop, awaits a coroutine, and returns."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    def run(function, *args):
        async def call():
            result = function(*args)
            return await result if asyncio.iscoroutine(result) else result

        return asyncio.run_coroutine_threadsafe(call(), loop).result(120)

    async def cancel_tasks():
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    try:
        yield run
    finally:
        run(cancel_tasks)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
