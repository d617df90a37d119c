"""The signals that ask a command to stop, as something to await."""

import asyncio
import signal


class Interrupts:
    def __init__(self) -> None:
        self._received: asyncio.Queue[signal.Signals] = asyncio.Queue()
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores SIGHUP, and that must stay so.
            numbers.append(signal.SIGHUP)
        for number in numbers:
            asyncio.get_running_loop().add_signal_handler(number, self._received.put_nowait, number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)

    async def next(self) -> signal.Signals:
        return await self._received.get()
